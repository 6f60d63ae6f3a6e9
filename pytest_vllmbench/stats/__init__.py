"""The one estimate of a change, and the rule on it. Nothing here knows a preset, a verdict or a file.

All sums are on costs, in which higher is worse. A cost is a logarithm as a rule, so a difference is a ratio.
"""
