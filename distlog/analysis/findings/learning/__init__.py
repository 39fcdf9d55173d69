"""Is the model learning what its owner thinks?"""
