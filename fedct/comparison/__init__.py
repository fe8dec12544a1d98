"""Was joining worth it? Each site scores the models, and the coordinator sets the results side by side."""
