"""How each rank ended, and where it was then."""
