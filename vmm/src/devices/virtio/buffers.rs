//! The guest's buffers in one direction of a request, as a byte stream or as an `iovec` array.

use libc::iovec;
use vm_memory::{GuestAddress, VolatileSlice};

use super::Fault;
use crate::memory::GuestRam;

/// What is left of some buffers. Each use consumes them from the front.
#[derive(Clone)]
pub struct Buffers {
    /// Keeps every span mapped.
    memory: GuestRam,
    /// Ranges of `memory`, none of them empty. Those before `first` are used up.
    spans: Vec<iovec>,
    first: usize,
    len: usize,
}

// SAFETY: the pointers are into `memory`, which is `Send`, and only used for volatile access.
unsafe impl Send for Buffers {}

impl Buffers {
    pub fn new(memory: GuestRam) -> Self {
        Self {
            memory,
            spans: Vec::new(),
            first: 0,
            len: 0,
        }
    }

    pub fn clear(&mut self) {
        self.spans.clear();
        (self.first, self.len) = (0, 0);
    }

    #[inline]
    pub fn push(&mut self, address: GuestAddress, len: u32) -> Result<(), Fault> {
        if len > 0 {
            let Some(slice) = self.memory.slice(address, len as usize) else {
                return Err(Fault::Buffer {
                    address: address.0,
                    len,
                });
            };
            let iov_base = slice.ptr_guard_mut().as_ptr().cast();
            self.spans.push(iovec {
                iov_base,
                iov_len: slice.len(),
            });
            self.len += slice.len();
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// Consumes up to `count` bytes, and shows `each` their pieces and where those start.
    #[inline]
    fn consume(&mut self, count: usize, mut each: impl FnMut(VolatileSlice, usize)) -> usize {
        let mut done = 0;
        while done < count
            && let Some(span) = self.spans.get_mut(self.first)
        {
            let len = span.iov_len.min(count - done);
            // SAFETY: the span is in `self.memory`, which outlives the slice.
            each(
                unsafe { VolatileSlice::new(span.iov_base.cast(), len) },
                done,
            );
            span.iov_base = span.iov_base.wrapping_byte_add(len);
            span.iov_len -= len;
            self.first += usize::from(span.iov_len == 0);
            done += len;
        }
        self.len -= done;
        done
    }

    /// Copies from the guest, and returns how much.
    pub fn read(&mut self, bytes: &mut [u8]) -> usize {
        self.consume(bytes.len(), |piece, at| _ = piece.copy_to(&mut bytes[at..]))
    }

    /// Copies to the guest, and returns how much.
    pub fn write(&mut self, bytes: &[u8]) -> usize {
        self.consume(bytes.len(), |piece, at| piece.copy_from(&bytes[at..]))
    }

    pub fn skip(&mut self, count: usize) {
        self.consume(count, |_, _| {});
    }

    /// Lends `call` the first `limit` bytes for a vectored system call, and consumes as many as
    /// it returns. The array it gets is valid for reads and writes during the call.
    #[inline]
    pub fn transfer(
        &mut self,
        limit: usize,
        call: impl FnOnce(*const iovec, i32) -> isize,
    ) -> std::io::Result<usize> {
        let spans = &mut self.spans[self.first..];
        let (mut count, mut covered) = (0, 0);
        while covered < limit
            && let Some(span) = spans.get(count)
        {
            (count, covered) = (count + 1, covered + span.iov_len);
        }
        let excess = covered.saturating_sub(limit);
        let spans = &mut spans[..count];
        if let Some(last) = spans.last_mut() {
            last.iov_len -= excess;
        }
        let result = call(spans.as_ptr(), count.try_into().unwrap_or(0));
        if let Some(last) = spans.last_mut() {
            last.iov_len += excess;
        }
        let done = result
            .try_into()
            .map_err(|_| std::io::Error::last_os_error())?;
        self.skip(done);
        Ok(done)
    }
}
