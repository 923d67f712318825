//! Change tracking for the large parts of a snapshot, which are saved only when modified.

use std::ops::{Deref, DerefMut};

/// A value that is marked dirty by every mutable access. A new value is dirty.
#[derive(Debug, Default)]
pub struct DirtyTracked<T> {
    value: T,
    is_clean: bool,
}

impl<T> DirtyTracked<T> {
    pub fn new(value: T) -> Self {
        DirtyTracked { value, is_clean: false }
    }

    /// Returns the value if it is dirty, and marks it clean.
    pub fn take_if_dirty(&mut self) -> Option<&T> {
        (!std::mem::replace(&mut self.is_clean, true)).then_some(&self.value)
    }
}

impl<T> Deref for DirtyTracked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for DirtyTracked<T> {
    fn deref_mut(&mut self) -> &mut T {
        self.is_clean = false;
        &mut self.value
    }
}
