"""The uses of ops on which the vendor's documents disagree or are silent, in the order that they are tried."""

from longcat_ascend.selftest import attention_trials, block_trials, graph_trials

DOUBTFUL = (*attention_trials.TRIALS, *block_trials.TRIALS, *graph_trials.TRIALS)
EVERY = (*DOUBTFUL, *block_trials.FOR_CHECK)
