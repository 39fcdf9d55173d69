"""`distlog check` runs real jobs on the user's machine, and tests what distlog says of them."""
