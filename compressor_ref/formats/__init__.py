"""Files: containers, the versions of the golden, finding the golden of a result, and the files of CANN."""
