"""Pure functions of (params, one row): the forms of the FM, their gradients, and Flax modules."""
