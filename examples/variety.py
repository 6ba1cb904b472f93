def variety(prompt, response, row):
    """The share of the response's words that are not repeats."""
    words = response.lower().split()
    return len(set(words)) / max(len(words), 1)
