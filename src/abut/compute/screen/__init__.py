"""The search for values that fast convolution would spread over their neighbours."""
