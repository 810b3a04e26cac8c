"""The verdict on a whole golden: as plain data, as text, as JSON and as a picture."""
