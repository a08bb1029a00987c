"""The C that is the same in floating point and in integers.

With several laws, `$pick` finds the region in force, and `$k` is its index.
"""

DOT = """
/* Each `known` below holds the readings, and then any memory. */
static inline pole_sum pole_dot(
    pole_sum sum, const pole_real *row, const pole_real *values, int count
) {
    int j;
    for (j = 0; j < count; ++j) sum += pole_product(row[j], values[j]);
    return sum;
}
"""
BEST_REGION = """
static inline int pole_best_region(const pole_real *known) {
    pole_sum highest = 0;
    int best = 0, k;
    for (k = 0; k < POLE_REGIONS; ++k) {
        const pole_sum score = pole_dot(pole_gate_bias[k], pole_gate[k], known, POLE_INPUTS);
$unless_finite        if (k == 0 || score > highest) { highest = score; best = k; }
    }
    return best;
}
"""
MARGIN = """
/* A shield's row, from its part in the readings and the memory, for the actions u. */
static inline pole_sum pole_margin(pole_sum part, int row, const pole_real *u) {
    return pole_dot(part, pole_shield[row] + POLE_INPUTS, u, POLE_ACTIONS);
}
"""
ABOUT_REGION = """
/* Returns the region in force at the readings x: the first with the highest score. */"""
REGION_WITH_MEMORY = """
static inline int pole_region(const pole_memory *m, const pole_real *x) {
    pole_real known[POLE_INPUTS] = {0};
    pole_memory copy = *m;
    pole_join(&copy, x, known);
    return pole_best_region(known) % POLE_REGIONS;
}
"""
ABOUT_GUARD = """
/* Writes the actions to apply into u, and returns whether it stepped in. A proposal that passes is
   applied. Otherwise, if the law's action passes, the action goes from that toward the proposal as
   far as it passes. Otherwise it is the law's."""
