"""Runs inside vLLM's workers, to report where their memory went and how they read the n-gram tables."""

import torch

from longcat_ascend.emulator import settings, trace

if settings.current().shapes_only:  # the published tables are larger than a test machine's memory
    from longcat_ascend.bench import shortcuts

    shortcuts.take()


class MemoryProbe:
    def tables(self):
        return type(self.model_runner.model.model.embedding.tables).__name__

    def memory(self):
        runner = self.model_runner
        layers = self.vllm_config.compilation_config.static_forward_context.values()
        caches = [layer.pages for layer in layers]
        tables = runner.model.model.embedding.tables
        return {
            "weights": runner.model_memory_usage,
            "activations": self.peak_activation_memory,
            "cache": sum(cache.nbytes for cache in caches),
            "cache tokens": caches[0].shape[0] * caches[0].shape[1],
            "host tables": tables.tensor.nbytes if hasattr(tables, "tensor") else 0,
            "token table": runner.req_states.all_token_ids.gpu.nbytes,
            "allocated": torch.npu.memory_allocated(),
            "peak": torch.npu.max_memory_allocated(),
        }

    def watch_steps(self):
        """From now on, note each step's waits for the device, from its inputs to the end of the main model."""
        runner, self.steps = self.model_runner, []
        execute = runner.execute_model

        def watched(scheduled, *arguments, **options):
            with trace.record() as events:
                output = execute(scheduled, *arguments, **options)
            kinds = [event.kind for event in events]
            if scheduled.total_num_scheduled_tokens:
                self.steps.append({"waits": kinds.count("sync"), "replayed": "replay" in kinds})
            return output

        runner.execute_model = watched

    def watched_steps(self):
        return self.steps
