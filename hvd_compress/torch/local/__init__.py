"""Local steps: each host trains alone, and the hosts meet to average the weights' change."""
