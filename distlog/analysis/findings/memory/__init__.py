"""Will the job fit in its memory?"""
