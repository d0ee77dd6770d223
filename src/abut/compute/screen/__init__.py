"""The search for values that fast convolution would smear over their neighbours."""
