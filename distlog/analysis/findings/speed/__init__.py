"""Why is the job slow?"""
