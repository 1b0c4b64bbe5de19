"""`induction --sae`: the features of a sparse autoencoder that respond to a repeat."""
