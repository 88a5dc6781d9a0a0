from vllm.v1.request import Request


class CountingRequest(Request):
    def count(self):
        return len(self._all_token_ids) + self.num_tokens  # an instance attribute, and a property
