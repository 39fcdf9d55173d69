"""Were all ranks given the same job?"""
