"""Reading a run. Analysis returns data; the terminal, the JSON and the report render it."""
