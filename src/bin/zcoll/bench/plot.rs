//! The results as an SVG: for each suite its times and its bandwidths, beside `memcpy`.

use std::ops::Range;

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::timing::Row;

const WIDTH: u32 = 1000;
const FONT: (&str, u32) = ("sans-serif", 14);
const SERIES: [(&str, RGBColor); 2] = [("zcoll", RGBColor(0, 114, 178)), ("memcpy", RGBColor(213, 94, 0))];

/// A suite's name, and each case's name and figures.
pub type Results = (String, Vec<(String, Row)>);
type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// A suite whose cases are named by their sizes is drawn by size, and any other by case.
fn is_by_size(cases: &[(String, Row)]) -> bool {
    cases.iter().all(|(name, row)| *name == row.bytes.to_string())
}

fn height(cases: &[(String, Row)]) -> u32 {
    if is_by_size(cases) { 300 } else { 110 + 20 * cases.len() as u32 }
}

pub fn draw(suites: &[Results]) -> Result<String> {
    let mut svg = String::new();
    let mut rest = SVGBackend::with_string(&mut svg, (WIDTH, suites.iter().map(|suite| height(&suite.1)).sum()))
        .into_drawing_area();
    rest.fill(&WHITE)?;
    for (suite, cases) in suites {
        let (band, below) = rest.split_vertically(height(cases));
        let (left, right) = band.split_horizontally(WIDTH / 2);
        let times: Vec<_> =
            cases.iter().map(|(_, row)| [row.median_ns, row.memcpy_ns].map(|time| time.max(0.1) / 1e3)).collect();
        let rates: Vec<_> = cases
            .iter()
            .zip(&times)
            .map(|((_, row), pair)| pair.map(|time| row.bytes.max(1) as f64 / time / 1e3))
            .collect();
        for (area, values, unit) in [(left, times, "microseconds"), (right, rates, "GB/s")] {
            if is_by_size(cases) {
                by_size(&area, suite, unit, cases, &values)
            } else {
                by_case(&area, suite, unit, cases, &values)
            }?;
        }
        rest = below;
    }
    rest.present()?;
    drop(rest);
    Ok(svg)
}

/// A logarithmic range with room round the values.
fn around(values: impl Iterator<Item = f64> + Clone) -> Range<f64> {
    values.clone().fold(f64::MAX, f64::min) / 3.0..values.fold(0.0, f64::max) * 3.0
}

fn number(value: &f64) -> String {
    format!("{}", *value as f32)
}

fn by_size(area: &Area, suite: &str, unit: &str, cases: &[(String, Row)], values: &[[f64; 2]]) -> Result<()> {
    let sizes = || cases.iter().map(|case| case.1.bytes as f64);
    let mut chart = ChartBuilder::on(area)
        .caption(suite, FONT)
        .margin(10)
        .x_label_area_size(40)
        .y_label_area_size(60)
        .build_cartesian_2d(around(sizes()).log_scale(), around(values.iter().flatten().copied()).log_scale())?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .x_desc("bytes")
        .y_desc(unit)
        .x_label_formatter(&number)
        .y_label_formatter(&number)
        .draw()?;
    for (index, (name, colour)) in SERIES.into_iter().enumerate() {
        let line = LineSeries::new(sizes().zip(values.iter().map(|pair| pair[index])), colour.filled().stroke_width(2));
        chart.draw_series(line.point_size(3))?.label(name).legend(move |at| Circle::new(at, 4, colour.filled()));
    }
    Ok(chart.configure_series_labels().position(SeriesLabelPosition::UpperLeft).draw()?)
}

fn by_case(area: &Area, suite: &str, unit: &str, cases: &[(String, Row)], values: &[[f64; 2]]) -> Result<()> {
    // The first case is at the top, under a row that is left to the legend.
    let rows = cases.len() as i32;
    let mut chart = ChartBuilder::on(area)
        .caption(suite, FONT)
        .margin(10)
        .x_label_area_size(40)
        .y_label_area_size(110)
        .build_cartesian_2d(around(values.iter().flatten().copied()).log_scale(), -1..rows + 2)?;
    let name = |row: &i32| {
        cases.get((rows - 1 - row) as usize).map_or(String::new(), |case| case.0.replace(char::is_control, " "))
    };
    let mut mesh = chart.configure_mesh();
    mesh.light_line_style(TRANSPARENT)
        .x_desc(unit)
        .x_label_formatter(&number)
        .y_labels(cases.len() + 4)
        .y_label_formatter(&name)
        .draw()?;
    for (index, (name, colour)) in SERIES.into_iter().enumerate() {
        let dots =
            values.iter().zip((0..rows).rev()).map(|(pair, row)| Circle::new((pair[index], row), 4, colour.filled()));
        chart.draw_series(dots)?.label(name).legend(move |at| Circle::new(at, 4, colour.filled()));
    }
    Ok(chart.configure_series_labels().position(SeriesLabelPosition::UpperRight).draw()?)
}
