"""Did the planner know the truth about the job?"""
