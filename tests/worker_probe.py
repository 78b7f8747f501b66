"""Runs inside vLLM's workers, to show tests what happens there."""

import torch

from longcat_ascend.serving.models import LongcatMtp

_draft_logits = {}
_compute_logits, _get_top_tokens = LongcatMtp.compute_logits, LongcatMtp.get_top_tokens


def _compute_and_keep_logits(model, hidden_states, spec_step_idx=0):
    """The copy goes to a fixed buffer, so that graphs replay it."""
    logits = _compute_logits(model, hidden_states, spec_step_idx)
    if spec_step_idx not in _draft_logits:
        _draft_logits[spec_step_idx] = logits.new_zeros(512, logits.shape[-1])
    _draft_logits[spec_step_idx][: len(logits)] = logits
    return logits


def _top_tokens_beside_logits(model, hidden_states, spec_step_idx=0):
    model.compute_logits(hidden_states, spec_step_idx)
    return _get_top_tokens(model, hidden_states, spec_step_idx)


LongcatMtp.compute_logits, LongcatMtp.get_top_tokens = _compute_and_keep_logits, _top_tokens_beside_logits


class WorkerProbe:
    def record_drafts(self):
        """From now on, keep (request, tokens known, drafts accepted, new drafts, their logits) for each proposal."""
        speculator, self.drafts = self.model_runner.speculator, []
        propose = type(speculator).propose

        def recording(batch, *arguments, **named):
            drafts = propose(speculator, batch, *arguments, **named)
            sampled, rejected = (tensor.tolist() for tensor in arguments[4:6])
            logits = torch.stack([_draft_logits[step] for step in range(drafts.shape[1])], dim=1).cpu()
            for row, (request, length) in enumerate(zip(batch.req_ids, batch.seq_lens.tolist(), strict=False)):
                if sampled[row]:
                    known, accepted = length - rejected[row] + 1, sampled[row] - 1
                    self.drafts.append((request, known, accepted, drafts[row].tolist(), logits[row].tolist()))
            return drafts

        speculator.propose = recording

    def recorded_drafts(self):
        return self.drafts

    def leave_early_draft_positions(self):
        """As if a short request had just used the drafter's rows."""
        with torch.inference_mode():
            self.model_runner.speculator.input_buffers.positions.zero_()

    def dummy_run(self):
        self.execute_dummy_batch()

    def count_replays(self):
        """From now on, count graph replays of the main model and of the drafter."""
        self.replays = {}
        for name, owner in (("main", self.model_runner), ("draft", self.model_runner.speculator)):
            for attribute in ("cudagraph_manager", "prefill_cudagraph_manager"):
                if manager := getattr(owner, attribute, None):
                    manager.run_fullgraph = self._counted(name, type(manager).run_fullgraph.__get__(manager))
        manager = self.model_runner.cudagraph_manager
        manager.run_pw_graph = self._counted("prefill", type(manager).run_pw_graph.__get__(manager))

    def _counted(self, name, function):
        def counting(*arguments):
            self.replays[name] = self.replays.get(name, 0) + 1
            return function(*arguments)

        return counting

    def counted_replays(self):
        return self.replays

    def plant(self, fault):
        """Break the running model in place, so that its graphs are broken too."""
        runner = self.model_runner
        selection, stops = runner.model.model.planner.selection, runner.model.model.embedding.hash.stops
        self.sound = [(tensor, tensor.clone()) for tensor in (selection.offsets, stops)]
        if fault == "dropped sink":
            selection.offsets[selection.scored] = 1
        elif fault == "window off by one":
            selection.offsets[-selection.window] -= 1
        elif fault == "hash ignores EOS":
            stops.fill_(-1)
        elif fault == "stale graph input":
            history = runner.model_state.history
            follow = history.follow
            history.follow = lambda batch: follow(batch) if batch.has_prefill else None

    def mend(self):
        for tensor, sound in self.sound:
            tensor.copy_(sound)
        vars(self.model_runner.model_state.history).pop("follow", None)

    def fill_with_secret(self, token, value):
        """As if earlier requests had left this in every slot, page and buffer. The engine must be idle."""
        runner = self.model_runner
        with torch.inference_mode():
            for cache in self.vllm_config.compilation_config.static_forward_context.values():
                cache.pages.fill_(value)
            state = runner.req_states
            tables = (state.all_token_ids.gpu, state.last_sampled_tokens, state.draft_tokens, state.next_prefill_tokens)
            for table in (*tables, runner.input_buffers.input_ids, runner.speculator.input_buffers.input_ids):
                table.fill_(token)

    def table_elements(self):
        return self.model_runner.model.model.embedding.tables.rows.numel()
