//! Numbers, sizes and durations as users type them.

use std::time::Duration;

/// Decimal, or hexadecimal after `0x`. Underscores may group the digits.
pub fn parse_number(text: &str) -> Result<u64, String> {
    let digits = text.trim().to_ascii_lowercase().replace('_', "");
    let parsed = match digits.strip_prefix("0x") {
        Some(hex) => u64::from_str_radix(hex, 16),
        None => digits.parse(),
    };
    parsed.map_err(|error| format!("{error}; write a number like 4096 or 0x1000"))
}

/// A memory size in bytes. Units are binary however they are spelled, and a bare number is MiB,
/// as for QEMU and kvmtool.
pub fn parse_memory(text: &str) -> Result<u64, String> {
    let sizes = parse_size::Config::new()
        .with_binary()
        .with_default_factor(1 << 20);
    let bytes = sizes.parse_size(text.trim());
    let pages = bytes
        .map_err(|error| format!("{error}; write a size like 512M or 2GiB"))?
        .div_ceil(4096);
    match pages.checked_mul(4096) {
        Some(bytes @ 1..) => Ok(bytes),
        _ => {
            Err("no guest can have that much or that little memory; write a size like 512M".into())
        }
    }
}

/// A duration like `500ms` or `2m`. A bare number is seconds.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let text = text.trim().to_ascii_lowercase();
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).map_err(|error| error.to_string()),
        Err(_) => humantime::parse_duration(&text).map_err(|error| error.to_string()),
    };
    parsed.map_err(|error| format!("{error}; write a duration like 500ms or 10s"))
}

/// A frequency like `999`, `0.5Hz` or `10k`, in hertz.
pub fn parse_rate(text: &str) -> Result<f64, String> {
    let text = text.to_ascii_lowercase().replace('_', "");
    let text = text.trim().trim_end_matches("hz").trim_end_matches("/s");
    let (number, factor) = text
        .strip_suffix('k')
        .map_or((text, 1.0), |number| (number, 1e3));
    let rate = number.trim().parse().ok().map(|rate: f64| rate * factor);
    rate.filter(|rate| rate.is_normal() && *rate > 0.0)
        .ok_or_else(|| "write a rate above zero, like 999 or 4kHz".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_spelling_of_a_gibibyte_is_one() {
        for text in [
            "1g", "1G", "1GB", "1GiB", "1 gib", "1024", "1024M", "1048576k", "1.0G", " 1g\r",
        ] {
            assert_eq!(parse_memory(text), Ok(1 << 30), "{text}");
        }
        for text in ["", "0", "-1G", "lots", "1X", "99999999999G"] {
            assert!(parse_memory(text).unwrap_err().contains("512M"), "{text}");
        }
    }

    #[test]
    fn rates_take_a_unit_or_mean_hertz() {
        for text in ["1500", "1_500Hz", "1.5k", "1.5 kHz", "1500/s"] {
            assert_eq!(parse_rate(text), Ok(1500.0), "{text}");
        }
        assert!(
            ["0", "-1", "inf", "nan", "1,5", "fast"]
                .iter()
                .all(|text| parse_rate(text).is_err())
        );
    }

    #[test]
    fn durations_take_a_unit_or_mean_seconds() {
        for text in ["1.5", "1500ms", "1500MS", "1s 500ms"] {
            assert_eq!(
                parse_duration(text),
                Ok(Duration::from_millis(1500)),
                "{text}"
            );
        }
        assert!(parse_duration("-1").is_err() && parse_duration("soon").is_err());
    }
}
