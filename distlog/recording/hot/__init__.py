"""What runs for each step and each collective. `Core` is the whole of its interface."""
