"""`flashpos check`: compares the accuracy of each kernel with a float64 reference."""
