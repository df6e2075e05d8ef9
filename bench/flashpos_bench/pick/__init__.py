"""`flashpos pick`: recommends a position encoding from a table of rules, without running a model."""
