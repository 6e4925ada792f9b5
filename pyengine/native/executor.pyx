"""Runs a plan: one step is one OpenMP region, in which every thread walks the same phases."""

from cpython.ref cimport PyObject
from cython.parallel cimport parallel, threadid
from libc.stdint cimport int64_t, uint64_t
from libcpp.atomic cimport atomic
from posix.time cimport CLOCK_MONOTONIC, CLOCK_THREAD_CPUTIME_ID

from pyengine.native.kernels cimport find_target
from pyengine.native.phase cimport Binder, Phase, Step
from pyengine.native.segments cimport StepBuilder
from pyengine.native.team cimport Worker, nanoseconds, wait_for_team

from pyengine.native.attention import AttentionPhase
from pyengine.native.contention import TeamSize
from pyengine.native.kernels import TARGET
from pyengine.native.matmul import MatmulPhase
from pyengine.native.pace import PrefetchPace
from pyengine.native.rows import RecurrentPhase, RowPhase
from pyengine.native.schedule import Kind


cdef extern from "simd/cpu.h" nogil:
    uint64_t STEP_FLOAT_MODE
    uint64_t float_mode()
    void set_float_mode(uint64_t)

cdef extern from * nogil:
    """
    #ifdef _OPENMP
    #include <omp.h>
    #define WITH_OPENMP 1
    #else
    #define omp_get_num_threads() 1
    #define WITH_OPENMP 0
    #endif
    """
    bint WITH_OPENMP
    int omp_get_num_threads()

HAS_OPENMP = WITH_OPENMP

_PHASES = {
    Kind.ROWS: RowPhase,
    Kind.MATMUL: MatmulPhase,
    Kind.RECURRENT: RecurrentPhase,
    Kind.ATTENTION: AttentionPhase,
}


cdef class Executor:
    cdef Binder binder
    cdef object plan, team_size, pace
    cdef list phases, outputs
    cdef PyObject **phase_list
    cdef int phase_count
    cdef int64_t *phase_times
    cdef int64_t elapsed
    cdef Worker *workers
    cdef StepBuilder builder
    cdef Step *current
    cdef atomic[int] interrupted

    def __init__(self, plan, int threads, target=None):
        if threads < 1:
            raise ValueError(f"threads must be at least 1, not {threads}")
        cdef Binder binder = Binder(plan, find_target(target or TARGET))
        self.plan = plan
        self.binder = binder
        self.team_size = TeamSize(threads if WITH_OPENMP else 1)
        self.pace = PrefetchPace()
        self._bind_phases()
        self._make_workers(threads)
        self.builder = StepBuilder(binder)
        self.current = &self.builder.step
        self.outputs = [binder.view(value) for value in plan.outputs]

    cdef void _bind_phases(self) except *:
        cdef int i
        self.phases = [
            _PHASES[each.kind](self.binder, each.operations) for each in self.plan.phases
        ]
        self.phase_count = len(self.phases)
        self.phase_list = <PyObject **>self.binder.allocate(self.phase_count * sizeof(void *))
        self.phase_times = <int64_t *>self.binder.allocate(self.phase_count * sizeof(int64_t))
        for i, phase in enumerate(self.phases):
            self.phase_list[i] = <PyObject *>phase
        matmuls = [phase for phase in self.phases if isinstance(phase, MatmulPhase)]
        for phase, following in zip(matmuls, matmuls[1:]):
            phase.following = following

    cdef void _make_workers(self, int threads) except *:
        cdef Worker *worker
        cdef int i
        scratch_bytes = max([(<Phase>phase).scratch_bytes for phase in self.phases], default=0)
        self.workers = <Worker *>self.binder.allocate(threads * sizeof(Worker))
        for i in range(threads):
            worker = &self.workers[i]
            worker.team = self.workers
            worker.index = i
            worker.interrupted = &self.interrupted
            worker.values = self.binder.allocate(self.plan.buffers.private_bytes)
            worker.scratch = self.binder.allocate(scratch_bytes)

    def step(self, segments, inputs=()):
        self.interrupted.store(0)
        self.builder.build(segments, inputs)
        self.current.slow_prefetch = self.pace.slow
        cdef int i, threads = self.team_size.current
        for i in range(threads):
            self.workers[i].passed = self.workers[i].slept = self.workers[i].starved = 0
            self.workers[i].arrivals.store(0)
            self.workers[i].taken[0].store(0)
            self.workers[i].victim = 0
        cdef int64_t began = nanoseconds(CLOCK_MONOTONIC)
        with nogil, parallel(num_threads=threads):
            self._work(&self.workers[threadid()], began)
        if self.interrupted.load():
            raise InterruptedError("The step was interrupted")
        starved = sum([self.workers[i].starved for i in range(threads)])
        self.team_size.record(self.elapsed * 1e-9, starved * 1e-9)
        if self.current.row_count == self.current.wanted == 1:
            self.pace.record(self.elapsed * 1e-9)
        return [output[:self.current.wanted] for output in self.outputs]

    def interrupt(self):
        self.interrupted.store(1)

    def profile(self):
        cdef int i
        seconds = [self.phase_times[i] * 1e-9 for i in range(self.phase_count)]
        for i in range(self.phase_count):
            self.phase_times[i] = 0
        return seconds

    cdef void _work(self, Worker *worker, int64_t began) noexcept nogil:
        cdef int64_t now, since = began, running = nanoseconds(CLOCK_THREAD_CPUTIME_ID)
        cdef uint64_t mode = float_mode()
        cdef int i
        set_float_mode(STEP_FLOAT_MODE)
        worker.size = omp_get_num_threads()  # OpenMP may give fewer than were asked for
        for i in range(self.phase_count):
            (<Phase>self.phase_list[i]).run(self.current, worker)
            if not wait_for_team(worker):
                break
            if worker.index == 0:
                now = nanoseconds(CLOCK_MONOTONIC)
                self.phase_times[i] += now - since
                since = now
        set_float_mode(mode)
        running = nanoseconds(CLOCK_THREAD_CPUTIME_ID) - running
        worker.starved = nanoseconds(CLOCK_MONOTONIC) - began - running - worker.slept
        if worker.index == 0:
            self.elapsed = since - began
