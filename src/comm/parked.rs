//! Running requests that an op's closure has dropped. To wait there could be to wait for the closure's own call.

use std::cell::RefCell;

use super::operation::Operation;

thread_local! {
    /// Each with its buffers, which go after it. A thread that ends waits for them.
    static PARKED: RefCell<Vec<(Operation, Box<dyn std::any::Any>)>> = const { RefCell::new(Vec::new()) };
}

/// Keeps a call and its buffers until the call has finished.
#[cold]
pub(super) fn park(operation: Operation, buffers: impl std::any::Any) {
    operation.running_task().into_iter().for_each(|task| {
        task.give_up();
        task.look();
    });
    sweep();
    let _ = PARKED.try_with(|parked| parked.borrow_mut().push((operation, Box::new(buffers))));
}

/// Frees those that have finished.
pub(super) fn sweep() {
    let is_over = |(operation, _): &mut (Operation, _)| operation.running_task().is_none_or(|task| task.is_over());
    drop(PARKED.try_with(|parked| Vec::from_iter(parked.borrow_mut().extract_if(.., is_over))));
}
