// Reading a mapped file that has been truncated raises SIGBUS, which ends the process. In a
// guarded mapping the read gives zeros instead, and the guard records that it happened.
#pragma once
#include <stddef.h>
#include <stdint.h>

#include <atomic>

// The signal handler walks the list without a lock, so guards are reused and never freed.
struct Guard {
    std::atomic<uintptr_t> start;  // 0 while the guard is not in use
    std::atomic<size_t> size;
    std::atomic<bool> faulted;
    Guard *next;
};

static std::atomic<Guard *> guards;

#ifdef _WIN32
static void keep_guarding() {}  // Windows refuses to truncate a mapped file
#else
#include <signal.h>
#include <sys/mman.h>

static struct sigaction earlier_action;
// A handler that replaced ours may hand a fault back to ours, so it gets one try.
static std::atomic<bool> was_replaced, was_tried;

static bool replace_with_zeros(uintptr_t address) {
    for (Guard *guard = guards; guard; guard = guard->next) {
        uintptr_t start = guard->start;
        size_t size = guard->size;
        if (start && address - start < size && guard->start == start) {
            guard->faulted = true;
            int flags = MAP_PRIVATE | MAP_ANON | MAP_FIXED;
            return mmap((void *)start, size, PROT_READ, flags, -1, 0) != MAP_FAILED;
        }
    }
    return false;
}

static void on_bus_error(int number, siginfo_t *info, void *context) {
    if (replace_with_zeros(uintptr_t(info->si_addr))) return;  // and the read is tried again
    bool came_back = was_replaced && was_tried.exchange(true);
    if (came_back || earlier_action.sa_handler == SIG_DFL || earlier_action.sa_handler == SIG_IGN) {
        signal(number, SIG_DFL);
        raise(number);
    } else if (earlier_action.sa_flags & SA_SIGINFO) {
        earlier_action.sa_sigaction(number, info, context);
    } else {
        earlier_action.sa_handler(number);
    }
}

// Installs the handler, and does so again if another has replaced it, as faulthandler's does.
static void keep_guarding() {
    static bool was_installed;
    was_tried = false;  // the process has survived any fault so far
    struct sigaction action = {};
    sigaction(SIGBUS, nullptr, &action);
    if (action.sa_sigaction == on_bus_error) return;
    was_replaced = was_installed;
    was_installed = true;
    action = {};
    action.sa_sigaction = on_bus_error;
    action.sa_flags = SA_SIGINFO | SA_ONSTACK;
    sigaction(SIGBUS, &action, &earlier_action);
}
#endif

// Callers hold the GIL, which keeps them apart.
static Guard *start_guarding(const void *start, size_t size) {
    keep_guarding();
    Guard *guard = guards;
    while (guard && guard->start) guard = guard->next;
    if (!guard) {
        guard = new Guard();
        guard->next = guards;
        guards = guard;
    }
    guard->faulted = false;
    guard->size = size;
    guard->start = uintptr_t(start);
    return guard;
}

static void stop_guarding(Guard *guard) { guard->start = 0; }
static bool has_faulted(const Guard *guard) { return guard->faulted; }
