"""`report`: what this machine does with the model, beside what we predicted, in one archive for a bug report."""
