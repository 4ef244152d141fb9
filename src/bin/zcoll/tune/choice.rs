//! From times to choices. A time counts as a ratio, so that short calls weigh as much as long ones.

fn cost(times: &[f64]) -> f64 {
    times.iter().map(|time| time.ln()).sum()
}

fn cheapest<T>(choices: impl Iterator<Item = (T, f64)>) -> T {
    choices.min_by(|a, b| a.1.total_cmp(&b.1)).expect("there is a choice").0
}

/// The row that is quickest over all.
pub fn best(rows: &[Vec<f64>]) -> usize {
    cheapest(rows.iter().map(|row| cost(row)).enumerate())
}

/// The column from which to take `above`, and not `below`.
pub fn threshold(above: &[f64], below: &[f64]) -> usize {
    cheapest((0..=above.len()).map(|from| (from, cost(&below[..from]) + cost(&above[from..]))))
}

/// The columns from which to take the second of three rows, and the third.
pub fn switches(rows: &[Vec<f64>]) -> [usize; 2] {
    let pairs = (0..=rows[0].len()).flat_map(|b| (0..=b).map(move |a| [a, b]));
    cheapest(pairs.map(|[a, b]| ([a, b], cost(&rows[0][..a]) + cost(&rows[1][a..b]) + cost(&rows[2][b..]))))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn one_noisy_time_moves_no_choice() {
        let rows = [vec![1.0, 2.0, 9.0, 40.0, 99.0], vec![3.0, 4.0, 5.0, 20.0, 70.0], vec![0.9, 8.0, 9.0, 30.0, 50.0]];
        assert_eq!((best(&rows[1..]), threshold(&rows[2], &rows[1]), switches(&rows)), (0, 4, [2, 4]));
    }
}
