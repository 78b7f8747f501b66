"""The uses of ops on which the vendor's documents disagree or are silent, in the order that they are tried.

A trial may rely on the options that earlier ones chose: attention uses the norms and the collectives, and a second
stream uses everything.
"""

from longcat_ascend.selftest import attention_trials, block_trials, collective_trials, draft_trials, graph_trials

FIRST_COLLECTIVES = collective_trials.EAGER
DOUBTFUL = (
    *block_trials.TRIALS,
    *collective_trials.TRIALS,
    *attention_trials.TRIALS,
    *draft_trials.TRIALS,
    *graph_trials.TRIALS,
)
EVERY = (*DOUBTFUL, *block_trials.FOR_CHECK)
