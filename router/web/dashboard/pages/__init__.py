"""One module for each page, with the function that loads what its template shows."""
