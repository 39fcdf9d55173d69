"""These modules record what a resumed run has to carry on from its checkpoint."""
