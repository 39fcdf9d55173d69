"""One module for each thing observed. Its `INTEGRATION` is found here, and needs no list.

None imports the library that it observes.
"""
