# The threads of one step: how they wait for each other and share work.

from libc.stdint cimport int64_t, uint8_t, uint64_t
from libcpp.atomic cimport (atomic, memory_order_acquire, memory_order_relaxed,
                            memory_order_release)
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, nanosleep, timespec
from posix.types cimport clockid_t


cdef extern from "simd/cpu.h" nogil:
    void cpu_relax()

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef enum:
    # A wait spins, then yields to any thread that wants the core, then sleeps.
    SPIN_NANOSECONDS = 20_000
    YIELD_NANOSECONDS = 500_000
    NAP_NANOSECONDS = 50_000

# Fields that different threads write lie 128 bytes apart, the largest cache line in use.
cdef struct Worker:
    atomic[uint64_t] arrivals
    char _after_arrivals[120]
    # Tasks taken from this worker's range: from its front in the low half, its back in the high.
    # Phases use the two in turn, so that one can be cleared while the other is in use.
    atomic[uint64_t] taken[2]
    char _after_taken[112]
    Worker *team
    atomic[int] *interrupted
    int index, size
    int victim  # how many places ahead the worker is whose range it now takes from
    uint64_t passed
    int64_t slept, starved  # nanoseconds
    uint8_t *values  # the one row of each value that stays within a phase
    uint8_t *scratch
    char _after_own[184]


cdef inline int64_t nanoseconds(clockid_t clock) noexcept nogil:
    cdef timespec time
    clock_gettime(clock, &time)
    return time.tv_sec * <int64_t>1_000_000_000 + time.tv_nsec


cdef inline bint is_interrupted(Worker *worker) noexcept nogil:
    return worker.interrupted.load(memory_order_relaxed)


cdef inline bint wait_for_team(Worker *worker) noexcept nogil:
    """A barrier. False once the step is interrupted, when the worker must stop."""
    cdef int other, spins = 0
    cdef int64_t began = 0, now
    cdef timespec nap = timespec(0, NAP_NANOSECONDS)
    worker.passed += 1
    worker.victim = 0
    worker.taken[worker.passed & 1].store(0, memory_order_relaxed)
    worker.arrivals.store(worker.passed, memory_order_release)
    for other in range(worker.size):
        while worker.team[other].arrivals.load(memory_order_acquire) < worker.passed:
            cpu_relax()
            spins += 1
            if spins < 64:
                continue
            if is_interrupted(worker):
                return False
            now = nanoseconds(CLOCK_MONOTONIC)
            began = began or now
            if now - began > YIELD_NANOSECONDS:
                nanosleep(&nap, NULL)
                worker.slept += nanoseconds(CLOCK_MONOTONIC) - now
            elif now - began > SPIN_NANOSECONDS:
                sched_yield()
                # Another thread had the core. Waking lets the system find an idle one.
                if nanoseconds(CLOCK_MONOTONIC) - now > SPIN_NANOSECONDS:
                    nanosleep(&nap, NULL)
    return not is_interrupted(worker)


cdef inline int share_start(Worker *worker, int index, int total) noexcept nogil:
    return <int>(<int64_t>total * index // worker.size)


cdef inline int claim(Worker *worker, int total) noexcept nogil:
    """The next of `total` tasks, or -1.

    Each worker walks its own long range, which keeps its memory stream unbroken, and then takes
    what is left of the others' from the back.
    """
    cdef int owner, first, end, front, back
    cdef uint64_t taken, step
    while worker.victim < worker.size and not is_interrupted(worker):
        owner = (worker.index + worker.victim) % worker.size
        first = share_start(worker, owner, total)
        end = share_start(worker, owner + 1, total)
        step = <uint64_t>1 << 32 if worker.victim else 1
        taken = worker.team[owner].taken[worker.passed & 1].fetch_add(step, memory_order_relaxed)
        front, back = <int>(taken & 0xffffffffU), <int>(taken >> 32)
        if front + back < end - first:
            return end - 1 - back if worker.victim else first + front
        worker.victim += 1
    return -1
