def why_it_is_right(mutant):
    return None
