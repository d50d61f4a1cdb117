//! `inject-memory-error`: a report, and the event that announces it.

use vsbi::abi::ras;

use super::Result;
use super::inject;
use crate::qmp::Error;
use crate::qmp::schema::{EventName, Inject};
use crate::qmp::tools::{MemoryError, Severity};
use crate::vm::control::Control;

pub fn memory_error(control: &mut Control, arguments: MemoryError) -> Result {
    let MemoryError {
        address,
        severity,
        hart,
        wait,
        timeout,
    } = arguments;
    let severity = match severity {
        Severity::Corrected => ras::Severity::Corrected,
        Severity::Recoverable => ras::Severity::Recoverable,
        Severity::Fatal => ras::Severity::Fatal,
    };
    let (error, local, hart) = (
        ras::MemoryError { address, severity },
        hart.is_some(),
        hart.unwrap_or(0),
    );
    // A report that no event announced would block its source for good.
    control.check_target(error.event(local), hart)?;
    inject::parse_timeout(timeout)?;
    let event =
        crate::ras::report(&control.machine.shared.ram.memory, error, local).map_err(Error::new)?;
    inject::sse(
        control,
        Inject {
            event: EventName(event),
            hart,
            wait,
            timeout,
            counter: None,
        },
    )
}
