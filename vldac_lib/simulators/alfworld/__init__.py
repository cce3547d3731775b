"""ALFWorld (Shridhar et al. 2021): household tasks, in text and in AI2-THOR."""
