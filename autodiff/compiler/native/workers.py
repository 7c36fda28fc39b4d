"""The thread pool's native half: `parallel_for` and the loop that each worker runs.

One job runs at a time; a caller that finds the pool busy runs its tasks itself. The job's tasks are dealt into one run
of neighbours per thread, so a thread meets the same data on each call, and one that finishes takes from the others.

All hand-off goes through one word, the gate: the job's number in bits 32-63, how many threads may join in bits 16-31
(none once it is shut), and how many workers are inside in bits 0-15. The caller shuts the gate when no task is left and
waits only for those inside, never for a worker that is asleep or has no processor.
"""

from collections.abc import Callable

from autodiff.compiler.native.assembler import INDEX, POINTER, VOID, Array, IrValue, Module
from autodiff.compiler.native.host import Host

PARALLEL_FOR = "pool.parallel_for"
MAX_THREADS = 256

# Some hundreds of microseconds: enough to bridge the Python between two calls, little beside a call to BLAS.
_SPINS = 8192


def declare_parallel_for(module: Module) -> str:
    return module.declare(f"declare void @{PARALLEL_FOR}(ptr, ptr, i64, i64)")


def parallel_for(
    name: str, task: Callable[..., None], count: IrValue | int, threads: IrValue | None, *shared: IrValue
) -> None:
    """Emit `task(index, *shared)` for each index below `count`: on the pool, or on this thread if `threads` is None."""
    function = shared[0].function
    count, context = function.constant(INDEX, count), function.allocate(INDEX, len(shared))
    for position, value in enumerate(shared):
        Array(context.pointer, value.type)[position] = value

    def write(context: IrValue, index: IrValue, worker: IrValue) -> None:
        task(index, *(Array(context, value.type)[position] for position, value in enumerate(shared)))

    symbol = function.module.define(name, [POINTER, INDEX, INDEX], write)
    if threads is None:
        with function.loop(0, count) as index:
            function.call(VOID, symbol, context.pointer, index, function.constant(INDEX, 0))
    else:
        pool = declare_parallel_for(function.module)
        function.call(VOID, pool, IrValue(function, POINTER, symbol), context.pointer, count, threads)


def pool_text(target: Host) -> str:
    """The pool as a module of its own. CPython's locks need no GIL and exist everywhere, so workers sleep on those."""
    give_way = "SwitchToThread" if "windows" in target.triple else "sched_yield"
    pause = ("llvm.x86.sse2.pause", "", "") if target.x86 else ("llvm.donothing", "", "")
    if target.arm:
        pause = "llvm.aarch64.isb", "i32", "i32 15"
    return f"""
; A thread's next task, the end of its run, whether it sleeps, and its lock; padded so that threads share no cache line.
%slot = type {{ i64, i64, i64, ptr, [12 x i64] }}
@slots = internal global [{MAX_THREADS} x %slot] zeroinitializer, align 128
@gate = internal global i64 0, align 128
@task = internal global ptr null
@context = internal global ptr null
@busy = internal global i64 0, align 128
@workers = internal global i64 0

; This code waits far more than it computes, and it compiles twice as fast unoptimised.
attributes #0 = {{ nounwind noinline optnone }}

declare void @{pause[0]}({pause[1]})
declare i32 @{give_way}()
declare i64 @llvm.smin.i64(i64, i64)
declare ptr @PyThread_allocate_lock()
declare i32 @PyThread_acquire_lock(ptr, i32)
declare void @PyThread_release_lock(ptr)
declare i64 @PyThread_start_new_thread(ptr, ptr)

; One turn of a wait. Now and then it offers the processor to others, which may be the very thread it waits for.
define internal void @relax(i64 %turn) #0 {{
  call void @{pause[0]}({pause[2]})
  %phase = and i64 %turn, 127
  %due = icmp eq i64 %phase, 127
  br i1 %due, label %offer, label %done
offer:
  call i32 @{give_way}()
  br label %done
done:
  ret void
}}

define internal void @run_tasks(i64 %worker, i64 %threads) #0 {{
entry:
  %task = load ptr, ptr @task
  %context = load ptr, ptr @context
  br label %visit
visit:
  %owner = phi i64 [%worker, %entry], [%neighbour, %move]
  %next = getelementptr %slot, ptr @slots, i64 %owner, i32 0
  %end.at = getelementptr %slot, ptr @slots, i64 %owner, i32 1
  %end = load i64, ptr %end.at
  br label %claim
claim:
  %index = atomicrmw add ptr %next, i64 1 monotonic
  %claimed = icmp slt i64 %index, %end
  br i1 %claimed, label %run, label %move
run:
  call void %task(ptr %context, i64 %index, i64 %worker)
  br label %claim
move:
  %after = add i64 %owner, 1
  %neighbour = urem i64 %after, %threads
  %home = icmp eq i64 %neighbour, %worker
  br i1 %home, label %done, label %visit
done:
  ret void
}}

define void @{PARALLEL_FOR}(ptr %task, ptr %context, i64 %count, i64 %limit) #0 {{
entry:
  %workers = load atomic i64, ptr @workers acquire, align 8
  %present = add i64 %workers, 1
  %allowed = call i64 @llvm.smin.i64(i64 %present, i64 %limit)
  %threads = call i64 @llvm.smin.i64(i64 %allowed, i64 %count)
  %several = icmp sgt i64 %threads, 1
  br i1 %several, label %take, label %alone
take:
  %taken = atomicrmw xchg ptr @busy, i64 1 acquire
  %free = icmp eq i64 %taken, 0
  br i1 %free, label %deal, label %alone
alone:
  %index = phi i64 [0, %entry], [0, %take], [%index.next, %run]
  %more = icmp slt i64 %index, %count
  br i1 %more, label %run, label %done
run:
  call void %task(ptr %context, i64 %index, i64 0)
  %index.next = add i64 %index, 1
  br label %alone
deal:
  %owner = phi i64 [0, %take], [%owner.next, %deal]
  %first = phi i64 [0, %take], [%end, %deal]
  %owner.next = add i64 %owner, 1
  %share = mul i64 %owner.next, %count
  %end = udiv i64 %share, %threads
  %next.at = getelementptr %slot, ptr @slots, i64 %owner, i32 0
  %end.at = getelementptr %slot, ptr @slots, i64 %owner, i32 1
  store i64 %first, ptr %next.at
  store i64 %end, ptr %end.at
  %dealt = icmp eq i64 %owner.next, %threads
  br i1 %dealt, label %open, label %deal
open:
  store ptr %task, ptr @task
  store ptr %context, ptr @context
  %seats = shl i64 %threads, 16
  %opening = add i64 %seats, {1 << 32}
  atomicrmw add ptr @gate, i64 %opening seq_cst
  br label %look
look:
  %worker = phi i64 [1, %open], [%worker.next, %looked]
  %asleep.at = getelementptr %slot, ptr @slots, i64 %worker, i32 2
  %asleep = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %awake = icmp eq i64 %asleep, 0
  br i1 %awake, label %looked, label %wake
wake:
  %lock.at = getelementptr %slot, ptr @slots, i64 %worker, i32 3
  %lock = load ptr, ptr %lock.at
  call void @PyThread_release_lock(ptr %lock)
  br label %looked
looked:
  %worker.next = add i64 %worker, 1
  %woken = icmp eq i64 %worker.next, %threads
  br i1 %woken, label %work, label %look
work:
  call void @run_tasks(i64 0, i64 %threads)
  atomicrmw sub ptr @gate, i64 %seats seq_cst
  br label %wait
wait:
  %turn = phi i64 [0, %work], [%turn.next, %linger]
  %gate = load atomic i64, ptr @gate acquire, align 8
  %inside = and i64 %gate, 65535
  %empty = icmp eq i64 %inside, 0
  br i1 %empty, label %leave, label %linger
linger:
  call void @relax(i64 %turn)
  %turn.next = add i64 %turn, 1
  br label %wait
leave:
  store atomic i64 0, ptr @busy release, align 8
  br label %done
done:
  ret void
}}

define internal void @serve(ptr %number) #0 {{
entry:
  %worker = ptrtoint ptr %number to i64
  %asleep.at = getelementptr %slot, ptr @slots, i64 %worker, i32 2
  %lock.at = getelementptr %slot, ptr @slots, i64 %worker, i32 3
  %lock = load ptr, ptr %lock.at
  br label %watch
watch:
  %served = phi i64 [-1, %entry], [%served, %join], [%job, %work], [%served, %idle], [%served, %rise]
  %turn = phi i64 [0, %entry], [%turn, %join], [0, %work], [%turn.next, %idle], [0, %rise]
  %gate = load atomic i64, ptr @gate monotonic, align 8
  %job = lshr i64 %gate, 32
  %seats = lshr i64 %gate, 16
  %threads = and i64 %seats, 65535
  %new = icmp ne i64 %job, %served
  %invited = icmp ult i64 %worker, %threads
  %wanted = and i1 %new, %invited
  br i1 %wanted, label %join, label %idle
join:
  %entered = add i64 %gate, 1
  %swap = cmpxchg ptr @gate, i64 %gate, i64 %entered acquire monotonic
  %inside = extractvalue {{ i64, i1 }} %swap, 1
  br i1 %inside, label %work, label %watch
work:
  call void @run_tasks(i64 %worker, i64 %threads)
  atomicrmw sub ptr @gate, i64 1 release
  br label %watch
idle:
  call void @relax(i64 %turn)
  %turn.next = add i64 %turn, 1
  %patient = icmp ult i64 %turn, {_SPINS}
  br i1 %patient, label %watch, label %doze
doze:
  ; A job that opened just now saw this worker awake. Then take the flag back, unless a wake-up is already on its way.
  store atomic i64 1, ptr %asleep.at seq_cst, align 8
  %latest = load atomic i64, ptr @gate seq_cst, align 8
  %quiet = icmp eq i64 %latest, %gate
  br i1 %quiet, label %block, label %stir
stir:
  %flag = atomicrmw xchg ptr %asleep.at, i64 0 seq_cst
  %called = icmp eq i64 %flag, 0
  br i1 %called, label %block, label %rise
block:
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  br label %rise
rise:
  br label %watch
}}

; Start one more worker if there are fewer than `wanted`, and say whether it did. Calls must not overlap.
define zeroext i1 @pool.grow(i64 %wanted) #0 {{
  %workers = load i64, ptr @workers
  %short = icmp slt i64 %workers, %wanted
  br i1 %short, label %start, label %no
start:
  %worker = add i64 %workers, 1
  %asleep.at = getelementptr %slot, ptr @slots, i64 %worker, i32 2
  %lock.at = getelementptr %slot, ptr @slots, i64 %worker, i32 3
  %lock = call ptr @PyThread_allocate_lock()
  call i32 @PyThread_acquire_lock(ptr %lock, i32 1)
  store i64 0, ptr %asleep.at
  store ptr %lock, ptr %lock.at
  %number = inttoptr i64 %worker to ptr
  %thread = call i64 @PyThread_start_new_thread(ptr @serve, ptr %number)
  %low = trunc i64 %thread to i32
  %refused = icmp eq i32 %low, -1
  br i1 %refused, label %no, label %yes
yes:
  store atomic i64 %worker, ptr @workers release, align 8
  ret i1 true
no:
  ret i1 false
}}

; For the child of a fork, which has none of the workers and none of the callers.
define void @pool.forget() #0 {{
  store i64 0, ptr @workers
  store i64 0, ptr @gate
  store i64 0, ptr @busy
  ret void
}}
"""
