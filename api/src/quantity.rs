//! Parses sizes as Kubernetes and Redis write them.

/// Parses a Kubernetes quantity, such as `500m`, `1.5Gi` or `1e3`.
pub fn parse_quantity(text: &str) -> Option<f64> {
    let binary =
        ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"].into_iter().zip((1..).map(|power| 1024_f64.powi(power)));
    let decimal = ["n", "u", "m", "", "k", "M", "G", "T", "P", "E"];
    let decimal = decimal.into_iter().zip((-3..).map(|power| 1000_f64.powi(power)));
    binary.chain(decimal).find_map(|(suffix, factor)| {
        let number: f64 = text.strip_suffix(suffix)?.parse().ok()?;
        (number.is_finite() && number >= 0.0).then_some(number * factor)
    })
}

/// Parses a Redis memory size, in which `1k` is 1000 and `1kb` is 1024.
pub fn parse_redis_size(text: &str) -> Option<f64> {
    let text = text.to_ascii_lowercase();
    let (digits, unit) = text.split_at(text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len()));
    let factor = match unit {
        "" | "b" => 1,
        "k" => 1_000,
        "m" => 1_000_000,
        "g" => 1_000_000_000,
        "kb" => 1 << 10,
        "mb" => 1 << 20,
        "gb" => 1 << 30,
        _ => return None,
    };
    Some(digits.parse::<f64>().ok()? * f64::from(factor))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_spelling_has_its_own_factor() {
        for (text, value) in
            [("500m", 0.5), ("0.5", 0.5), ("1.5Ki", 1536.0), ("2M", 2e6), ("1e3", 1e3), ("1E", 1e18)]
        {
            assert_eq!(parse_quantity(text), Some(value), "{text}");
        }
        for text in ["", "1GB", "1gi", "-1", "inf", "1 Gi"] {
            assert_eq!(parse_quantity(text), None, "{text}");
        }
        assert_eq!(
            ["1k", "1KB", "7", "1Gi", "mb"].map(parse_redis_size),
            [Some(1e3), Some(1024.0), Some(7.0), None, None]
        );
    }
}
