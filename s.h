/* A controller, exported by distill.
 * convention: u = W x + b clipped to the limits: for u = -K x take K = -W
 * states: "x"
 * actions: "u"
 * low: -100.0
 * high: 100.0
 * shield: an action u passes where every row times stack(x u 1) is at least 0
 * dt: unknown
 * safety: unchecked
 * verdict: unknown
 * requires: "-1 <= x <= 1"
 * time: for all time
 * time model: discrete: the dynamics give the next state and not its rate
 * start: "x" from -0.1 to 0.1
 * ranges: none
 * signals: none
 * shield faces: any proposals: in every episode from the start and from every reading and action that pass
 * shield must keep: "-1 <= x <= 1"
 * arithmetic: real numbers: the rounding of deployed code is not covered
 */
#ifndef S_H
#define S_H

#define S_STATES 1
#define S_ACTIONS 1
#define S_STATE_NAMES {"x"}
#define S_ACTION_NAMES {"u"}

typedef double s_real;

static const s_real s_W[S_ACTIONS][S_STATES] = {
    {-0.5}
};
static const s_real s_b[S_ACTIONS] = {0.0};

/* Writes the actions for the state x into u, which must not overlap x. */
static inline void s_act(const s_real *x, s_real *u) {
    int i, j;
    for (i = 0; i < S_ACTIONS; ++i) {
        s_real sum = s_b[i];
        for (j = 0; j < S_STATES; ++j) sum += s_W[i][j] * x[j];
        u[i] = sum;
    }
    if (u[0] < -100.0) u[0] = -100.0;
    if (u[0] > 100.0) u[0] = 100.0;
}

#define S_SHIELD_ROWS 1
static const s_real s_shield[S_SHIELD_ROWS][S_STATES + S_ACTIONS + 1] =
{
    {0.0, 0.0, 1.0}
};

/* Writes the actions to apply into u, and returns whether it stepped in. A proposal that passes is
   applied. Otherwise, if the law's action passes, the action goes from that toward the proposal as
   far as it passes. Otherwise it is the law's. Do not use -ffast-math, which hides a NaN. */
static inline int s_guard(
    const s_real *x, const s_real *proposed, s_real *u
) {
    s_real fallback[S_ACTIONS], wanted[S_ACTIONS], share = 1;
    int i, j, finite = 1, passes = 1, fallback_passes = 1;
    s_act(x, fallback);
    for (j = 0; j < S_ACTIONS; ++j) {
        wanted[j] = proposed[j];
        if (!(wanted[j] >= -1.7976931348623157e+308 && wanted[j] <= 1.7976931348623157e+308)) finite = 0;
    }
    if (wanted[0] < -100.0) wanted[0] = -100.0;
    if (wanted[0] > 100.0) wanted[0] = 100.0;
    for (i = 0; finite && i < S_SHIELD_ROWS; ++i) {
        const s_real *row = s_shield[i];
        s_real at_fallback = row[S_STATES + S_ACTIONS], at_wanted;
        for (j = 0; j < S_STATES; ++j) at_fallback += row[j] * x[j];
        at_wanted = at_fallback;
        for (j = 0; j < S_ACTIONS; ++j) {
            at_fallback += row[S_STATES + j] * fallback[j];
            at_wanted += row[S_STATES + j] * wanted[j];
        }
        if (!(at_wanted >= -1.7976931348623157e+308 && at_wanted <= 1.7976931348623157e+308)) finite = 0; /* overflow */
        if (!(at_fallback >= 0)) fallback_passes = 0;
        if (!(at_wanted >= 0)) {
            s_real allowed = at_fallback / (at_fallback - at_wanted);
            passes = 0;
            if (!(allowed >= share)) share = allowed > 0 ? allowed : 0;
        }
    }
    for (j = 0; j < S_ACTIONS; ++j) {
        if (finite && passes) u[j] = wanted[j];
        else if (!(finite && fallback_passes && share > 0)) u[j] = fallback[j];
        else u[j] = fallback[j] + share * (wanted[j] - fallback[j]);
    }
    if (u[0] < -100.0) u[0] = -100.0;
    if (u[0] > 100.0) u[0] = 100.0;
    return !(finite && passes);
}

#endif
