"""`after` runs once, after `before` has ended and before the lock is freed, whoever is signalled."""

import signal

import pytest
from support import eventually, signal_each

from pytest_vllmbench.host.locks import lease


@pytest.fixture
def job(project, cleanup):
    """Starts a run whose server hangs, and gives it once `hooks` has a line."""

    def start(reached, **keys):
        project.preset(
            **{
                "script": {"boot": "hang"},
                "before": ["echo before >> hooks"],
                "after": ["sleep 0.3; echo after >> hooks"],
            }
            | keys
        )
        run = cleanup.enter_context(project.start("pytest", "suites", "--preset=p", "-k", "speed"))
        cleanup.callback(run.kill)
        eventually(lambda: reached in hooks(project) if reached else project.boots)
        return run

    return start


def hooks(project):
    return (project.path / "hooks").read_text().split() if (project.path / "hooks").exists() else []


def once_the_lock_is_free(project):
    lease(["cpu"], 1, "the next run", 20, print).release()
    return hooks(project)


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP"])
def test_a_signal_to_the_whole_job(project, job, name):
    signal_each(job(None), getattr(signal, name))
    assert (once_the_lock_is_free(project), project.survivors) == (["before", "after"], [])


def test_a_kill_frees_the_lock_only_after_after(project, job):
    job(None).kill()
    assert once_the_lock_is_free(project) == ["before", "after"]


@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_slow_before_is_ended_first(project, job, name):
    slow = "trap 'sleep 0.4; echo ended >> hooks; exit' TERM; echo before >> hooks; sleep 30 & wait"
    job("before", before=[slow], after=["echo after >> hooks"], timeouts={"stop": 5}).send_signal(
        getattr(signal, name)
    )
    assert once_the_lock_is_free(project) == ["before", "ended", "after"]


def test_an_after_that_a_signal_to_the_job_cuts_short_runs_again(project, job):
    run = job("stopping", script={}, after=["echo stopping >> hooks; sleep 1; echo after >> hooks"])
    signal_each(run, signal.SIGTERM)
    assert once_the_lock_is_free(project) == ["before", "stopping", "stopping", "after"]


@pytest.mark.parametrize("reached", [None, "first"])
def test_the_run_stands_in_for_a_killed_watchdog(project, job, reached):
    after = ["echo first >> hooks; sleep 1; echo done >> hooks", "echo second >> hooks"]
    run = job(reached, script={"boot_delay": 0.5}, after=after)
    signal_each(run, signal.SIGKILL, "servers.watchdog")
    assert "the watchdog was killed" in run.communicate()[0]
    assert (hooks(project), project.survivors) == (["before", "first", "done", "second"], [])
