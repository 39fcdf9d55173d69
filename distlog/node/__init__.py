"""The node process: watching from outside, shipping, the live console and native output."""
