"""What is missing from the record?"""
