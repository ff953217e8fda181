"""scikit-learn's interface: a thin shell around the same path that configs take."""
