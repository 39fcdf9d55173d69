"""`distlog check`: real jobs on the user's own machine, and whether distlog got them right."""
