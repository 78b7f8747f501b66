import torch


def capture(work, pool=None):
    graph = torch.npu.NPUGraph()
    with torch.npu.graph(graph, pool=pool):
        result = work()
    return graph, result
