"""Did the job go on from its checkpoint as if it had never stopped?"""
