import ast
import copy

import pytest


@pytest.fixture
def with_names():
    """The function `f` of some source as it is, and once more for each subexpression of a condition, given a name."""

    def variants(source, namespace):
        tree = ast.parse(source)
        tests = [node.test for node in ast.walk(tree) if isinstance(node, ast.If)]
        parts = {id(x) for test in tests for x in ast.walk(test) if isinstance(x, (ast.BinOp, ast.Call, ast.Compare))}
        for chosen in [None, *(at for at, node in enumerate(ast.walk(tree)) if id(node) in parts)]:
            variant = copy.deepcopy(tree)
            if chosen is not None:
                variant = _Naming(list(ast.walk(variant))[chosen]).visit(variant)
            space = dict(namespace)
            exec(ast.unparse(ast.fix_missing_locations(variant)), space)
            yield space["f"]

    return variants


class _Naming(ast.NodeTransformer):
    def __init__(self, part):
        self.part = part

    def visit(self, node):
        if node is self.part:
            return ast.Name("named", ast.Load())
        holds_it = isinstance(node, ast.If) and any(x is self.part for x in ast.walk(node.test))
        node = self.generic_visit(node)
        return [ast.Assign([ast.Name("named", ast.Store())], self.part), node] if holds_it else node
