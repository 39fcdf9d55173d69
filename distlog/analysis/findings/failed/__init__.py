"""Why did the job fail or hang?"""
