"""Which `if` or loop a watch names when the ops of two steps differ."""

import contextlib

import pytest
import torch

import jitviz as jv
from tests.trie.test_watch import watch_each

X, ALWAYS, NEVER = torch.ones(2), True, False


def unrolled(times):
    if X is not None:
        for _ in range(times):
            X.sin()
        X.cos()


def unrolled_last(times):
    for _ in range(times):
        X.sin()


def calls_a_helper(times):
    X.neg()
    if times > 2:
        torch.nn.functional.relu(X)
    else:
        # Neither this comment nor the helper's loop is to blame.
        unrolled_last(0)
        X.cos()


def logs_now_and_then(times):
    for _ in range(1):
        X.neg()
        if times == 3:
            X.sum()


def checks_for_nan_first(times):
    if torch.isnan(X.sum()):
        return
    if times == 3:
        X.sin()
    X.cos()


def skips_the_rest(times):
    if X.sum() * float(times) > 5:
        return
    X.sin()
    if ALWAYS:
        X.cos()


def loops_around_a_steady_branch(times):
    for _ in range(times):
        if ALWAYS:
            X.sin()
        X.cos()


def loops_inside_a_steady_branch(times):
    if ALWAYS:
        for _ in range(times):
            X.sin()


def evaluates():
    if ALWAYS:
        X.sin()
    X.cos()


def evaluates_now_and_then(times):
    X.neg()
    if times == 3:
        evaluates()


def has_a_steady_branch_next(times):
    if times == 3:
        X.sin()
    if ALWAYS:
        X.cos()


def chooses_among_arms(times):
    if NEVER:
        X.neg()
    elif times == 3:
        X.sin()
    elif ALWAYS:
        X.cos()


def matches(times):
    match times:
        case 2:
            X.sin()
        case _:
            X.cos()


def chooses_in_one_line(times):
    if ALWAYS:
        X.sin() if times == 3 else X.cos()


@pytest.mark.parametrize("items", [(2, 3), (3, 2)])
@pytest.mark.parametrize(
    ("step", "named"),
    [
        (unrolled, "`for _ in range(times):`"),
        (unrolled_last, "`for _ in range(times):`"),
        (calls_a_helper, "`if times > 2:`"),
        (logs_now_and_then, "`if times == 3:`"),
        (checks_for_nan_first, "`if times == 3:`"),
        (skips_the_rest, "`if X.sum() * float(times) > 5:`"),
        (loops_around_a_steady_branch, "`for _ in range(times):`"),
        (loops_inside_a_steady_branch, "`for _ in range(times):`"),
        (evaluates_now_and_then, "`if times == 3:`"),
        (has_a_steady_branch_next, "`if times == 3:`"),
        (chooses_among_arms, "`elif times == 3:`"),
        (matches, "`match times:`"),
        (chooses_in_one_line, "`X.sin() if times == 3 else X.cos()`"),
    ],
)
def test_the_clause_that_holds_only_one_way_is_named(step, named, items):
    after = watch_each(step, items).divergences().after[0]
    assert after.endswith(named) and after.count("`") == 2


def nests_its_conditions(times):
    if times == 3:  # noqa: SIM102
        if ALWAYS:
            X.sin()


def converts(times):
    if ALWAYS:
        (X if times == 3 else X.double()).float()


def drops_out(times):
    X.neg()
    if ALWAYS:
        torch.nn.functional.dropout(X, training=times == 3)


def picks_a_function(times):
    if X.sum().item() > 0:
        {2: torch.sin, 3: torch.cos}[times](X)


@pytest.mark.parametrize("items", [(2, 3), (3, 2)])
@pytest.mark.parametrize("step", [nests_its_conditions, converts, drops_out, picks_a_function])
def test_no_branch_is_named_that_the_ops_do_not_show_to_have_changed(step, items):
    (row,) = watch_each(step, items).divergences().itertuples()
    assert row.cause == "control flow"
    assert "ALWAYS" not in row.after and "item" not in row.after


def test_set_up_in_the_first_step_is_not_blamed_on_a_branch():
    with jv.watch() as w:
        X.neg()
        for _ in range(2):
            unrolled(1)
            jv.mark_step()
    assert w.divergences().after.tolist() == [""]


def test_an_if_is_not_blamed_for_a_conditional_expression_inside_it():
    with jv.watch() as w:
        for step in w.each(range(4)):
            x = torch.ones(2)
            if ALWAYS:
                x = x.exp() if step == 3 else x
            x.cos()

    assert list(w.divergences().after.str[:23]) == ["one of the 2 conditions"]


def picks_a_function(step):
    if X.sum() > 0:
        [torch.nn.Identity(), torch.exp][step == 3](X)
    X.cos()


def gives_up(step):
    if X.sum() > 0:
        with contextlib.suppress(ZeroDivisionError):
            X.mul(1 / (step - 3))
    X.cos()


def has_two_tests(step):
    if X.sum() > 0 and step == 3:
        X.exp()
    X.cos()


def has_an_inner_if(step):
    if X.sum() > 0:  # noqa: SIM102
        if step == 3:
            X.exp()
    X.cos()


@pytest.mark.parametrize(
    ("step", "named"),
    [
        (picks_a_function, ""),
        (gives_up, ""),
        (has_two_tests, "the branch at"),
        (has_an_inner_if, "`if step == 3:`"),
    ],
)
def test_a_tensors_truth_that_never_changed_is_not_blamed(step, named):
    with jv.watch() as w:
        for number in w.each(range(4)):
            step(number)

    (after,) = w.divergences().after.fillna("")
    assert named in after if named else not after
    assert ".item()" not in after
