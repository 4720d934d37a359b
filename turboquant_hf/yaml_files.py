"""Reading a small YAML file that anyone may have written."""

from itertools import chain
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.composer import MaxDepthExceededError
from ruamel.yaml.constructor import BaseConstructor, DuplicateKeyError, SafeConstructor
from ruamel.yaml.nodes import MappingNode, Node, ScalarNode
from ruamel.yaml.resolver import VersionedResolver

_MOST_BYTES, _DEEPEST = 2**17, 16
_TOO_LARGE = f"larger than {_MOST_BYTES // 1024} KiB, with any aliases written out"
_TOO_DEEP = f"nested more than {_DEEPEST} levels deep"


class _Resolver(VersionedResolver):
    # Whatever version a file declares: in 1.1, 010 is eight and 1:30 is ninety.
    processing_version = (1, 2)


class _Constructor(SafeConstructor):
    def flatten_mapping(self, node: MappingNode) -> None:
        # ruamel.yaml looks for repeated keys only in mappings that merge no other.
        if node.merge is None:
            own = [pair for pair in node.value if pair[0].tag != "tag:yaml.org,2002:merge"]
            BaseConstructor.construct_mapping(self, MappingNode(node.tag, own))
        super().flatten_mapping(node)

    def construct_document(self, node: Node) -> Any:
        # A few lines of aliases can stand for gigabytes, or for a list that holds itself.
        pending, size = [(node, 1)], 0
        while pending:
            part, depth = pending.pop()
            size += len(part.value) or 1
            if size > _MOST_BYTES or depth > _DEEPEST:
                raise ValueError(_TOO_DEEP if depth > _DEEPEST else _TOO_LARGE)
            if not isinstance(part, ScalarNode):
                children = chain.from_iterable(part.value) if isinstance(part, MappingNode) else part.value
                pending += [(child, depth + 1) for child in children]
        return super().construct_document(node)


def read_yaml(path: Path) -> Any:
    """Plain data, by YAML 1.2. Whatever is wrong with the file is a `ValueError` of one line."""
    yaml = YAML(typ="safe", pure=True)
    yaml.Resolver, yaml.Constructor, yaml.max_depth = _Resolver, _Constructor, _DEEPEST
    try:
        with path.open("rb") as file:
            # Given bytes, the parser deals with byte-order marks and line endings itself.
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ValueError(_TOO_LARGE)
        return yaml.load(data)
    except MaxDepthExceededError:
        raise ValueError(_TOO_DEEP) from None
    except DuplicateKeyError as error:
        raise ValueError(f"line {error.problem_mark.line + 1}: {error.problem.partition(' with value')[0]}") from None
    except Exception as error:  # a malformed date, number or tag raises whatever Python's conversion of it does
        raise ValueError(" ".join(str(error).split())) from None
