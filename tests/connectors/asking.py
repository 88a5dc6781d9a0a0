"""Requests, and what their answers are held to."""

import http.client
import itertools
import json
import secrets
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from tests.support.models import random_prompts

NEW_TOKENS = 8
_seeds = itertools.count(100)


def fresh(*lengths):
    """Prompts that no server has seen."""
    return random_prompts(lengths, next(_seeds))


def tokens(server, prompt, count=NEW_TOKENS, **body):
    return server.complete(prompt, max_tokens=count, ignore_eos=True, **body)["token_ids"]


def cold(server, prompt, count=NEW_TOKENS):
    """The salt keeps it from any cache, and leaves nothing that others could hit."""
    return tokens(server, prompt, count, cache_salt=secrets.token_hex(8))


def at_once(function, items):
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(function, items))


@contextmanager
def meanwhile(server, prompt, **body):
    """Yields the future of a response."""
    body = {"max_tokens": NEW_TOKENS, "ignore_eos": True, "return_token_ids": True} | body
    thread = ThreadPoolExecutor(1)
    yield thread.submit(server.post, "completions", prompt=prompt, **body)
    thread.shutdown(wait=False)


@contextmanager
def abandoned(server, prompt, **body):
    """The client hangs up at the end."""
    body = {"prompt": prompt, "max_tokens": 400, "ignore_eos": True} | body
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as link:
        link.request(
            "POST", "/v1/completions", json.dumps(body), {"Content-Type": "application/json"}
        )
        yield link


def tokens_in(response):
    assert response.ok, response.text
    return response.json()["choices"][0]["token_ids"]


def error_in(response):
    assert not response.ok, response.text
    return response.json()["error"]["message"]
